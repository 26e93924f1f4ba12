"""A federation as its chain shows it: the audit, and the web pages."""
