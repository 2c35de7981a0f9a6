"""What users are told: the wording of errors and warnings, and progress bars."""
