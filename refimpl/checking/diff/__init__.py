"""The parts of `diff`: read two weight sets, pair their arrays, explain each pair, name causes."""
