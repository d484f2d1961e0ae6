"""What each figure should stay within. A row that an engine lacks has no target for it."""

START, COMMAND_LINE, MEMORY = "start", "cli", "memory"
PROJECT_SIZE, KEPT_WORKSPACES = "project-size", "kept-workspaces"
GUEST_MEMORY, HANDLER = "guest-memory", "handler"
WARM, POOL, AUDIT = "warm", "pool", "audit"
COMMANDS, SANDBOXES = "commands", "sandboxes"
DEFAULT_NETWORK, FIRST_CONNECTION = "default-network", "first-connection"
GATEWAY, CLIENTS = "gateway", "gateway-clients"

_WARM = {WARM: 1.5, POOL: 1, COMMANDS: 1, AUDIT: 1.5}
# Milliseconds added, and commands that went wrong.
_WARM |= {GATEWAY: 5, CLIENTS: 0}
# A ratio to --net host, and milliseconds added.
_NETWORK = {DEFAULT_NETWORK: 1.15, FIRST_CONNECTION: 50}

# Start-up should not grow at all. The tenth is room for noise.
_EVERY_ENGINE = {START: 1.5, COMMAND_LINE: 5, PROJECT_SIZE: 1.1, KEPT_WORKSPACES: 1.1, MEMORY: 25}

TARGETS: dict[str, dict[str, float]] = {
    "kernel": {
        **_EVERY_ENGINE,
        **_WARM,
        **_NETWORK,
        **{"build": 1.05, "search": 1.3, "unpack": 1.5, "spawn": 1.05, "python": 1.02},
    },
    "dispatch": {
        **_EVERY_ENGINE,
        **_WARM,
        **_NETWORK,
        **{"build": 1.15, "search": 1.4, "unpack": 2.5, "spawn": 1.5, "python": 1.02},
        GUEST_MEMORY: 2,
        HANDLER: 1,
    },
    "translate": {
        **_WARM,
        **_NETWORK,
        **{START: 2, "build": 1.8, "search": 1.8, "spawn": 2.5, "python": 1.3},
        **{"gzip": 1.1, "sha256sum": 1.1, "getppid": 1.4},
        HANDLER: 1,
    },
}


def of(engine: str, row: str) -> float | None:
    return TARGETS.get(engine, {}).get(row)
