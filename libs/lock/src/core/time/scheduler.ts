import { Alarm, now } from './clock.js';

/** Something that a scheduler rings at a time. */
export interface Task {
  /** Set by the scheduler: when the task is due, and its position in the heap or -1. */
  due: number;
  slot: number;
  ring(): void;
}

/**
 * The deadlines of one instance's calls and leases, on one timer. Nearly all are cancelled before it next rings,
 * so new tasks wait unordered behind a heap, and enter it only then.
 */
export class Scheduler {
  private readonly all: Task[] = [];
  /** The first `ordered` tasks of `all` are the heap. */
  private ordered = 0;
  private readonly alarm = new Alarm(() => this.ringDue());

  schedule(task: Task, due: number): void {
    task.due = due;
    if (task.slot < 0) task.slot = this.all.push(task) - 1;
    else if (task.slot < this.ordered) this.place(task, task.slot);
    this.alarm.by(due);
  }

  cancel(task: Task): void {
    const { all } = this;
    let gap = task.slot;
    if (gap < 0) return;
    if (gap < this.ordered) {
      if (gap < --this.ordered) this.place(all[this.ordered], gap);
      gap = this.ordered;
    }
    const last = all.pop()!;
    if (gap < all.length) (all[gap] = last).slot = gap;
    task.slot = -1;
    if (all.length === 0) this.alarm.clear();
  }

  tasks(): Task[] {
    return [...this.all];
  }

  private ringDue(): void {
    const time = now();
    try {
      for (let task = this.earliest(); task && task.due <= time; task = this.earliest()) {
        this.cancel(task);
        task.ring();
      }
    } finally {
      this.alarm.at(this.earliest()?.due ?? Infinity);
    }
  }

  private earliest(): Task | undefined {
    while (this.ordered < this.all.length) this.place(this.all[this.ordered], this.ordered++);
    return this.all[0];
  }

  /** Moves `task` up or down from that slot to where it belongs in the heap. */
  private place(task: Task, from: number): void {
    const { all, ordered } = this;
    let slot = from;
    for (let parent = (slot - 1) >> 1; slot > 0 && all[parent].due > task.due; parent = (slot - 1) >> 1) {
      (all[slot] = all[parent]).slot = slot;
      slot = parent;
    }
    for (let child = 2 * slot + 1; child < ordered; child = 2 * slot + 1) {
      if (child + 1 < ordered && all[child + 1].due < all[child].due) child++;
      if (all[child].due >= task.due) break;
      (all[slot] = all[child]).slot = slot;
      slot = child;
    }
    (all[slot] = task).slot = slot;
  }
}
