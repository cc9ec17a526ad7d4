"""Conversations: from messages to a prompt, and from a reply to reasoning, content and calls."""
