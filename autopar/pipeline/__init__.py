"""The split in time, stage cuts, residuals, schedules, and the jobs that result."""
