"""The explorer: a local server of the report's page, which reads a store on demand."""
