"""A small JSON client for an API server, which shares no code with Berth's connector."""

import http.client
import json
import ssl
from contextlib import closing
from urllib.parse import urlencode

MERGE_PATCH = "application/merge-patch+json"


class ApiError(Exception):
    def __init__(self, status, text):
        super().__init__(f"{status}: {text}")
        self.status = status
        self.text = text


class Api:
    """Keyword arguments become the query. A status of 400 or more raises ApiError. Threads may share one."""

    def __init__(self, port, certificate, token):
        self.port = port
        self.tls = ssl.create_default_context(cafile=certificate)
        self.token = token

    def get(self, path, **query):
        return self._call("GET", path, None, query)

    def post(self, path, body, **query):
        return self._call("POST", path, body, query)

    def put(self, path, body, **query):
        return self._call("PUT", path, body, query)

    def patch(self, path, body, content_type=MERGE_PATCH, **query):
        return self._call("PATCH", path, body, query, content_type)

    def delete(self, path, body=None, **query):
        return self._call("DELETE", path, body, query)

    def connect(self, timeout=60):
        return http.client.HTTPSConnection("127.0.0.1", self.port, context=self.tls, timeout=timeout)

    def has(self, path):
        """False also while the server is down."""
        try:
            self.get(path)
        except (ApiError, OSError, http.client.HTTPException):
            return False
        return True

    def _call(self, method, path, body, query, content_type="application/json"):
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": content_type}
        target = f"{path}?{urlencode(query)}" if query else path
        with closing(self.connect()) as connection:
            connection.request(method, target, None if body is None else json.dumps(body), headers)
            reply = connection.getresponse()
            text = reply.read().decode()
        if reply.status >= 400:
            raise ApiError(reply.status, text)
        return json.loads(text) if "json" in reply.getheader("Content-Type", "") else text
