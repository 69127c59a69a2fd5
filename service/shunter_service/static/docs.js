// Swagger UI over the service's own description.

import { getJson, storedKey } from "./service.js";

const place = document.getElementById("docs");
try {
  const spec = await getJson("openapi.json");
  const ui = SwaggerUIBundle({
    domNode: place,
    spec: { ...spec, servers: [{ url: new URL(".", location).href.replace(/\/$/, "") }] },
    docExpansion: "none",
    validatorUrl: null, // The default is on the internet.
    onComplete: () => {
      ui.layoutActions.show(["operations-tag", spec.tags[0].name], true);
      if (storedKey()) ui.preauthorizeApiKey("key", storedKey());
    },
  });
} catch (error) {
  place.textContent = `The API's description could not be loaded: ${error.message}`;
}
