"""The network of a sandbox that has network rules. It runs in a thread of the supervisor's.

To see where a connection is denied, follow one `connect`:

1. `broker.ConnectBroker.connect` gets the guest's socket from the engine.
2. `enforcer.Enforcer.admit` asks `rules.Rules.check_connect`, which decides. A denial goes to the
   supervisor, which logs it and applies --on-deny.
3. `outbound.dialer` resolves the name, has the rules check each address, and connects.
4. `tcp.proxy` checks the TLS server name and relays the bytes, or hands them to `http.inspector`.
   There `http.match` decides each request.

`nameserver` and `udp` ask the same rules about lookups and datagrams. `service` builds all this.
"""
