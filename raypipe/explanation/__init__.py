"""What makes each score, each subtype and each patient's place in it."""
