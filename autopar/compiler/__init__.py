"""The split in time, stage cuts, residuals, and the jobs that result."""
