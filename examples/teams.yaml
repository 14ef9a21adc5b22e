# Quotas, shares and pool states. See the difference with "berth apply -f examples/teams.yaml --dry-run".
pools:
  default:
    state: active
    wholePoolQuota: {count: 5000}
    quotas:
      default: {cpu: 16, memory: 64Gi, gpu: 0.5}  # For each user, where their own quota leaves a resource out.
      vision: {cpu: 128, gpu: 8}
      speech: {cpu: 64, gpu: 4}
    shares:
      default: {cpu: 8}
      vision: {cpu: 32}
