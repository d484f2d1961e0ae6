"""Output and dialogues on the user's terminal."""
