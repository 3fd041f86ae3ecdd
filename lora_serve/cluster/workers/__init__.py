"""A replica's workers. Ray starts them, and the replica then calls them over Unix sockets.

RayExecutor, a WorkerGroup   --calls.py-->   WorkerServer, in a WorkerActor   -->   Worker
"""
