"""The few operations that layers are written in. They hold the engine's speed tricks.

Each module's first lines say what its operation equals; a reader needs no more than that.
"""
