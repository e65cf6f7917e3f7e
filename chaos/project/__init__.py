"""The Django project that the campaign's workers and senders run."""
