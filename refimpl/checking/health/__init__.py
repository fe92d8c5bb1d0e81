"""The parts of `doctor`. Only `engine_patient` imports the engine, so TFF models share the rest."""
