"""`demo`: a small real Ray job with a leak, and the whole path from the exporter to Slack."""
