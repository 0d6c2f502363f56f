"""The JSON format of pyhf: its schema, patches, reader and writer."""
