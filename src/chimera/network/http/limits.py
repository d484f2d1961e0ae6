"""Sizes, counts and timeouts. docs/troubleshooting.md lists those that users meet."""

REQUEST_HEAD = 64 << 10
RESPONSE_HEAD = 256 << 10
STREAMS = 100
"""At once on one HTTP/2 connection."""
REQUESTS = 1024
"""At once in a sandbox."""
EXTRA_CONNECTIONS = 256
"""Connections to servers, beyond one for each of the guest's."""

HANDSHAKE_SECONDS = 15.0
IDLE_SECONDS = 300.0
"""For a guest's next request."""
ANSWER_SECONDS = 1200.0
"""For the head of a response, from the last piece of the request. A body may take for ever."""
HALF_CLOSED_SECONDS = 60.0
"""Of a server's silence, when the guest has shut its sending side and so may be gone."""
LINGER_SECONDS = 5.0
"""For a guest to finish sending what nobody will read."""

RELEASED, RELEASE_SECONDS = 3, 0.2
"""A stream may pause after bytes that only look like the start of a secret. So many then go on."""

JUDGE_SECONDS = 30.0
JUDGE_BODY = 8 << 10
JUDGE_BODY_SECONDS = 2.0
JUDGE_HEAD = 16 << 10
JUDGE_PER_MINUTE = 120
JUDGE_AT_ONCE = 8
JUDGE_CACHE = 4096

RECORDED_BODY = 128 << 10
RECORD = 512 << 20
