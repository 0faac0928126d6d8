"""Tables as text, for several tools: the CSV and JSON Lines that users give, and the pages of reports."""
