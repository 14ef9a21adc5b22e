"""Someone at the console, with cookies and no browser."""

import urllib.parse
import urllib.request
from types import SimpleNamespace


class _Stay(urllib.request.HTTPErrorProcessor):
    def http_response(self, request, response):
        return response

    https_response = http_response


class Visitor:
    """It follows no redirect."""

    def __init__(self, link, context=None):
        self.origin = urllib.parse.urljoin(link, "/")[:-1]
        routes = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
        self._opener = urllib.request.build_opener(*routes, urllib.request.HTTPCookieProcessor(), _Stay())

    def open(self, address, form=None, **headers):
        body = None if form is None else urllib.parse.urlencode(form).encode()
        address = urllib.parse.urljoin(self.origin, address)
        request = urllib.request.Request(address, body, {"Origin": self.origin} | headers)
        with self._opener.open(request, timeout=60) as reply:
            fields = {"location": reply.headers["Location"], "cookie": reply.headers["Set-Cookie"]}
            return SimpleNamespace(status=reply.status, text=reply.read().decode(), **fields)
