"""Scheduler, page accounts and prefix cache. Plain data in and out: no torch, no Ray."""
