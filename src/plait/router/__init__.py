"""`plait route`: one address in front of replicas, or of prefill and decode pools."""
