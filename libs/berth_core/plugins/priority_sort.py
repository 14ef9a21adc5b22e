from berth_core.framework.interface import QueuedJob, Sort


class PrioritySort(Sort):
    def sort_key(self, job: QueuedJob) -> int:
        return -job.priority
