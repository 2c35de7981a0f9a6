"""Planning a job, dividing it among workers and writing its steps into a store."""
