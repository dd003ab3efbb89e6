"""The sending side: a rank, its sessions with receivers, and one offer."""
