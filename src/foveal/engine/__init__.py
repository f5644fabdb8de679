"""One replica: its start-up, and the step that joins the scheduler to the workers."""
