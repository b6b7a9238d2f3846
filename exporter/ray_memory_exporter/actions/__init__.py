"""The only code that touches a job."""
