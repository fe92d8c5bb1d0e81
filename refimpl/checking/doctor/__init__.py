"""The parts of `doctor`. Only `numpy_model` imports the engine, so TFF models share the rest."""
