// Swagger UI over the service's own description.

import { asBytes, getJson, storedKey } from "./service.js";

const EXTENSIONS = /^application\/x-(npy|npz|safetensors|tar)\b/;
const LARGE_INTEGER = /(?<![\d.])\d{16,}(?![\d.])/;

// Swagger UI reads a file as text unless it is an attachment, and rounds a large int64 as it indents JSON.
function intact({ content, contentType, headers }) {
  if (content instanceof Blob) {
    const extension = contentType.match(EXTENSIONS)?.[1] ?? "bin";
    return { headers: { "content-disposition": `attachment; filename="answer.${extension}"`, ...headers } };
  }
  return LARGE_INTEGER.test(content) ? { contentType: "text/plain" } : {};
}

// To open a route, Swagger UI parses the whole description again, which takes seconds. The other routes are not needed.
const withOneRoute = (resolveSubtree) => (spec, path, options) =>
  resolveSubtree({ ...spec, paths: path[0] === "paths" ? { [path[1]]: spec.paths[path[1]] } : {} }, path, options);

const corrections = ({ fn }) => ({
  fn: { resolveSubtree: withOneRoute(fn.resolveSubtree) },
  // Without this box, which starts out ticked, a field that is left empty is not sent.
  components: { ParameterIncludeEmpty: () => null },
  wrapComponents: {
    responseBody: (Original, { React }) => (props) => React.createElement(Original, { ...props, ...intact(props) }),
  },
});

function withKeyAsBytes(request) {
  const key = request.headers.Authorization;
  return key ? { ...request, headers: { ...request.headers, Authorization: asBytes(key) } } : request;
}

const place = document.getElementById("docs");
try {
  const spec = await getJson("openapi.json");
  const ui = SwaggerUIBundle({
    domNode: place,
    spec: { ...spec, servers: [{ url: new URL(".", location).href.replace(/\/$/, "") }] },
    docExpansion: "none",
    validatorUrl: null, // The default is on the internet.
    plugins: [corrections],
    requestInterceptor: withKeyAsBytes,
    showMutatedRequest: false, // curl takes the key as it was typed.
    onComplete: () => {
      ui.layoutActions.show(["operations-tag", spec.tags[0].name], true);
      if (storedKey()) ui.preauthorizeApiKey("key", storedKey());
    },
  });
} catch (error) {
  place.textContent = `The API's description could not be loaded: ${error.message}`;
}
