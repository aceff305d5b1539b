"""What every long-running shell needs: back-off, SQLite, logs and metrics."""
