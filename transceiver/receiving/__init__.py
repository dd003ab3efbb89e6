"""The receiving side: a rank, its connections to senders, one transfer, and the agreement among the ranks."""
