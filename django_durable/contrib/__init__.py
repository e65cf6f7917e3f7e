"""Optional integrations, built on the public interface alone."""
