"""GPU calls are traced once and then replayed. docs/internals/replay.md explains how."""
