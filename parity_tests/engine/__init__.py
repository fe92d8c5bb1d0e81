"""The engine against oracles and identities, without TFF."""
