"""Client-level differential privacy: settings, accounting, and the secret behind the noise."""
