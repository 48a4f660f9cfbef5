"""One model on one device: engine, scheduler, KV cache, models and text. Internal."""
