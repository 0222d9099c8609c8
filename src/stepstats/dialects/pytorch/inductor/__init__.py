"""Reading the text that Inductor keeps of a compiled graph, and tracing it back to the model."""
