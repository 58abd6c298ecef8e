"""ModelConfig: its schema, its text and JSON forms, and Triton's defaults."""
