from berth_core.plugin_api import QueuedJob, Sort


class PrioritySort(Sort):
    def sort_key(self, job: QueuedJob) -> int:
        return -job.priority
