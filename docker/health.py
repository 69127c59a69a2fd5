"""The image's health check. SHUNTER_HEALTH_URL is for a service with TLS, or with a port that a flag sets."""

import os
import ssl
import sys
from urllib.error import HTTPError
from urllib.request import HTTPSHandler, ProxyHandler, build_opener

port = os.environ.get("SHUNTER_PORT", "")  # which Kubernetes may have set to a URL
url = os.environ.get("SHUNTER_HEALTH_URL", f"http://127.0.0.1:{port if port.isdigit() else 8000}/health")
# The certificate names the service's public host, not loopback; and no secret is sent.
context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
try:
    build_opener(ProxyHandler({}), HTTPSHandler(context=context)).open(url, timeout=4).close()
except HTTPError as error:
    sys.exit(f"{url}: {error}: {error.read().decode(errors='replace')}")
except OSError as error:
    sys.exit(f"{url}: {error}")
