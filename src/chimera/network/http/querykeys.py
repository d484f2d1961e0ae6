"""Moves a placeholder from a URL to a header, where an API takes its key in either.

No secret is put into a URL, which servers log and repeat. aider sends Gemini's key in one.
"""

from __future__ import annotations

import re

from chimera.network.http import messages
from chimera.network.http.messages import Request

_GOOGLE = ("generativelanguage.googleapis.com", "aiplatform.googleapis.com")
_HEADER = b"x-goog-api-key"
_KEY = re.compile(rb"key=(chimera-[0-9a-f]+)")


def move_to_header(request: Request, host: str) -> None:
    path, _, query = request.target.partition(b"?")
    if host not in _GOOGLE and not re.search(rb"/models/[^/]+:\w+\Z", path):
        return
    parameters = query.split(b"&")
    if found := next(filter(None, map(_KEY.fullmatch, parameters)), None):
        rest = b"&".join(each for each in parameters if each != found[0])
        request.target = path + b"?" + rest if rest else path
        request.headers = [*messages.without(request.headers, (_HEADER,)), (_HEADER, found[1])]
