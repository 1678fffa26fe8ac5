/*
 * What B remembers of A when Redis loses data: that A is idle, or that it is not on the roster.
 * B may have been cut off since, while A took a lock. See docs/maintainers/model.md.
 */

#include "rules.h"

mtype:rule = { none, idleExpires, awaitReaders, countUnseen, dropIsNoLeave };

/* In ticks, which keep only the order of the floor, the time for which B believes that A is idle, and A's lease. */
#define FLOOR  1
#define BELIEF 3
#define LEASE  5

mtype:state = { lost, quiet, open };
mtype:listing = { unlisted, idle, locking };
mtype:phase = { asleep, waking, awake };

/* The server */
mtype:state record = open;
mtype:listing entry = idle; /* A's */
byte age, lease;
byte unaware;  /* for how long B may still believe that A is idle */
bool awaited;  /* A is */
bool dropped;  /* A has been pruned at some time */
bool seen[2] = true;

/* A */
mtype:phase phase = asleep;
byte left;

/* B */
mtype:listing copy = locking;
byte belief;
bool knowsOfDrop, current = true;

byte losses;
bool oneHolder = true;

inline tick() {
  if :: lease -> lease-- :: else fi;
  if :: left -> left-- :: else fi;
  if :: unaware -> unaware-- :: else fi;
  if :: belief && HAS(idleExpires) -> belief-- :: else fi;
  if :: record == quiet && age < LEASE -> age++ :: else fi
}

inline begin() {
  if
  :: record == lost ->
    record = quiet;
    unaware = BELIEF;
    awaited = entry != unlisted;
    entry = (awaited -> locking : unlisted)
  :: else
  fi
}

inline recall() {
  if
  :: seen[A]
  :: !seen[A] && copy != unlisted -> entry = locking; awaited = !belief
  /* Only the snapshot lists A, so B takes it to have left. */
  :: !seen[A] && copy == unlisted && !(knowsOfDrop && HAS(dropIsNoLeave)) -> entry = unlisted; awaited = false
  :: else
  fi
}

inline heartbeatOfB() {
  begin();
  if :: record == quiet && !current -> recall() :: else fi;
  dropped = dropped || knowsOfDrop;
  /* The heartbeat tells which roster B has read. */
  unaware = (current && copy == locking && entry == locking && phase != asleep -> 0 : BELIEF);
  seen[B] = true
}

inline prune() { entry = unlisted; dropped = true; seen[A] = false }

active proctype a() {
  do
  :: d_step { phase == asleep -> phase = waking; SAY("wants its first lock") }
  :: d_step {
      begin();
      entry = (phase == asleep -> idle : locking);
      if :: record == quiet -> lease = left; awaited = false :: else fi;
      if :: phase == waking && (!unaware || !HAS(awaitReaders)) -> phase = awake :: else fi;
      seen[A] = true;
      SAY("sends a heartbeat")
    }
  :: d_step { phase == awake && seen[A] && record == open -> lease = LEASE; left = LEASE; SAY("enters") }
  od
}

active proctype b() {
  do
  :: d_step {
      heartbeatOfB();
      copy = entry; belief = (entry == idle -> BELIEF : 0); knowsOfDrop = dropped; current = true;
      SAY("sends a heartbeat")
    }
  :: d_step { heartbeatOfB(); SAY("sends a heartbeat, and the reply is lost") }
  :: d_step {
      current && record == open && !lease -> SAY("enters");
      oneHolder = !left;
      assert(oneHolder)
    }
  od
}

inline lose(remains) {
  losses++;
  record = lost; entry = remains;
  age = 0; lease = 0; unaware = 0; awaited = false; dropped = false;
  seen[A] = false; seen[B] = false; current = false
}

active proctype server() {
  do
  :: d_step { tick(); printf("A tick passes\n") }
  :: d_step {
      record == quiet && age >= (awaited -> LEASE : FLOOR) -> record = open; age = 0; awaited = false;
      if :: !seen[A] && entry != unlisted -> prune() :: else fi;
      if :: !seen[B] && !HAS(countUnseen) -> unaware = 0 :: else fi;
      printf("The quiet period ends\n")
    }
  :: d_step { record == open && !left && entry != unlisted -> prune(); printf("A is pruned\n") }
  /* If neither B nor the record knew of A, it would be a stranger, as in recovery.pml. */
  :: d_step { losses < 2 && copy != unlisted -> lose(unlisted); printf("Redis comes back empty\n") }
  :: d_step { losses < 2 -> lose(idle); printf("Redis comes back from a snapshot in which A is idle\n") }
  od
}
