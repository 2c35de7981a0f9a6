"""Studies, which go from prompts to a report and can be resumed."""
