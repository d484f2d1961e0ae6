"""The ways to run a sandbox. Begin with `protocol`; `registry` lists them."""
