"""OpenAI's videos API. A request becomes a job, which is kept on disk and waits in the same queue as the images."""
