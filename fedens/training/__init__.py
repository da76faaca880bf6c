"""Local plans, and the trainers that carry them out."""
