"""Models on the providers' official SDKs. Each module needs the extra of its name."""
