"""Verdicts and self-contained HTML pages, as pure functions of stored records."""
