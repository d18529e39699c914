"""What a job holds, where each piece lives, and how it is sent, compared and stored."""
