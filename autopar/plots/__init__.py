"""Pictures of plans and profiles. They need matplotlib."""
