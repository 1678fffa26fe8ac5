/*
 * A Cluster slot moves between two shards that may lose their data. See docs/maintainers/model.md.
 *
 * B may start at any time. recovery.pml covers the roster, so here a quiet period awaits both instances.
 */
#include "rules.h"

mtype:rule = {
  none,
  holdRequests, freshHeartbeat, sourceOpen, quietOnGain, askQuiet, askBelieved,
  compareDigest, keepDigest, everyLease,
  noAbandonedMove
};

#define FAULTS 2
#define LEASE  2

#define SOURCE   0
#define RECEIVER 1
#define NAME(i)  (1 << i)

mtype:state = { missing, quiet, open, dead };
mtype:phase = { staying, migrating, moved };
/* What an instance has made of the move. It is 'answered' once the source has answered a heartbeat since. */
mtype:gain = { unseen, checking, answered, mustBegin, settled };

/* The shards */
mtype:state record[2] = open;
byte awaited[2], age[2];
byte current[2];  /* the instances that name its epoch */
bool digest;      /* the receiver's record counts the slot among its own */
mtype:phase slot = staying;
bit keyAt;
byte lease[2];

/* The instances */
byte started = NAME(A);
byte returning[2];   /* for each shard, the instances that have sent it a heartbeat before */
mtype:gain gain[2] = unseen;
bool sawOpen[2];     /* its last heartbeat found the source open */
byte left[2];        /* its own count of its lease. At 0 it has been told */

byte faults;
/* Scratch, which rests at these values between steps and so adds no states. */
byte j = 2, to;
bool oneHolder = true;

#define IN(set, i)  ((set) & NAME(i))
#define VIEW(i)     (gain[i] == unseen -> SOURCE : RECEIVER)
#define CHECKING(i) (gain[i] == checking || gain[i] == answered)
#define KEY_ON(s)   (keyAt == s && (lease[A] || lease[B]))

inline countDown(timer) { if :: timer -> timer-- :: else fi }

/* ---- Heartbeats ---- */

#define DIGEST(i)      (gain[i] != unseen && (!CHECKING(i) || !HAS(keepDigest)))
#define UNACCOUNTED(i) (gain[i] == mustBegin || !IN(returning[RECEIVER], i) && digest != DIGEST(i) && HAS(compareDigest))

inline reset(s, state) { record[s] = state; age[s] = 0; awaited[s] = 0 }

inline heartbeat(s, i, begins) {
  if
  :: record[s] == missing || begins ->
    reset(s, quiet); awaited[s] = NAME(A) | NAME(B); current[s] = 0; SAY("begins a quiet period")
  :: else
  fi;
  current[s] = current[s] | NAME(i);
  returning[s] = returning[s] | NAME(i)
}

/* ---- Where an operation goes ---- */

/* The source answers ASK for a key that it does not have, and MOVED once the slot has gone. */
#define ASKED(i)     (VIEW(i) == SOURCE && slot == migrating && !KEY_ON(SOURCE))
#define TARGET(i)    (ASKED(i) -> RECEIVER : VIEW(i))
#define BELIEVED(i)  (IN(current[SOURCE], i) || record[SOURCE] != dead && IN(returning[SOURCE], i) && !HAS(askBelieved))
#define REACHES(i)   (IN(current[TARGET(i)], i) && gain[i] != mustBegin \
  && (VIEW(i) == RECEIVER || slot != moved) && (!ASKED(i) || BELIEVED(i)))
#define MAY_ASK(i)   (REACHES(i) && record[TARGET(i)] == open \
  && (!CHECKING(i) || !HAS(holdRequests)) && (!ASKED(i) || sawOpen[i] || !HAS(askQuiet)))

/* Only a shard that still awaits the holder takes a lease back. Any other tells it that the lease has gone. */
inline renew(i, span) {
  to = TARGET(i);
  if
  :: lease[i] && keyAt == to || IN(awaited[to], i) -> keyAt = to; left[i] = span; lease[i] = left[i]
  :: else -> left[i] = 0; SAY("is told that its lease has gone")
  fi;
  to = 0
}

#define PUTS_BACK(s, i)   (left[i] && (VIEW(i) == s || HAS(everyLease)))
#define MAY_RECLAIM(s, i) (IN(current[s] & awaited[s], i) && (!PUTS_BACK(s, i) || REACHES(i)))

inline reclaim(s, i) {
  if :: PUTS_BACK(s, i) -> renew(i, left[i]) :: else fi;
  awaited[s] = awaited[s] & ~NAME(i)
}

/* ---- A gained slot ---- */

#define INTACT(i) (CHECKING(i) && (gain[i] == answered || !HAS(freshHeartbeat)) \
  && (sawOpen[i] || !HAS(sourceOpen)))

inline endCheck(i, outcome) { gain[i] = outcome; sawOpen[i] = false }

/* ---- The steps ---- */

#define STARTED      IN(started, me)
#define MAY_OPEN(s)  (record[s] == quiet && (!awaited[s] || age[s] == LEASE))
#define FAULT(possible) faults < FAULTS && (possible) -> faults++

inline lose(s, remains) {
  reset(s, remains);
  current[s] = 0;
  if :: keyAt == s -> lease[A] = 0; lease[B] = 0 :: else fi
}

active [2] proctype instance() {
  do
  :: d_step { !STARTED -> started = started | NAME(me); SAY("starts, and sees the slot on the source") }
  :: d_step {
      !STARTED && slot == moved -> started = started | NAME(me); gain[me] = settled;
      SAY("starts, and sees the slot on the receiver")
    }
  :: d_step {
      STARTED && record[SOURCE] != dead -> SAY("sends a heartbeat to the source");
      heartbeat(SOURCE, me, false);
      sawOpen[me] = (record[SOURCE] == open);
      if
      :: gain[me] == checking -> gain[me] = answered
      :: gain[me] == mustBegin || gain[me] == settled -> endCheck(me, gain[me])
      :: else
      fi
    }
  :: d_step {
      STARTED -> SAY("sends a heartbeat to the receiver");
      heartbeat(RECEIVER, me, UNACCOUNTED(me));
      digest = DIGEST(me);
      if :: gain[me] == mustBegin -> gain[me] = settled :: else fi
    }
  :: d_step { MAY_RECLAIM(SOURCE, me) -> reclaim(SOURCE, me); SAY("tells the source that it is done") }
  :: d_step { MAY_RECLAIM(RECEIVER, me) -> reclaim(RECEIVER, me); SAY("tells the receiver that it is done") }

  :: d_step { STARTED && slot == moved && gain[me] == unseen -> gain[me] = checking; SAY("sees the move") }
  :: d_step { INTACT(me) -> endCheck(me, settled); SAY("finds the source intact") }
  /* The check may run out of time whatever the source's state. */
  :: d_step { CHECKING(me) -> endCheck(me, (HAS(quietOnGain) -> mustBegin : settled)); SAY("doubts the source") }

  :: d_step {
      MAY_ASK(me) && !left[me] && !lease[1 - me] -> SAY("enters");
      keyAt = TARGET(me); lease[me] = LEASE; left[me] = LEASE;
      oneHolder = !left[1 - me];
      assert(oneHolder)
    }
  :: d_step { left[me] && REACHES(me) -> SAY("renews"); renew(me, LEASE) }
  :: d_step { left[me] -> left[me] = 0; lease[me] = 0; SAY("releases") }
  od
}

active proctype shards() {
  do
  :: d_step {
      printf("A tick passes\n");
      for (j : 0 .. 1) {
        countDown(lease[j]); countDown(left[j]);
        if :: record[j] == quiet && age[j] < LEASE -> age[j]++ :: else fi
      }
      skip
    }
  :: d_step { MAY_OPEN(SOURCE) -> reset(SOURCE, open); printf("The source's quiet period ends\n") }
  :: d_step { MAY_OPEN(RECEIVER) -> reset(RECEIVER, open); printf("The receiver's quiet period ends\n") }

  :: d_step { slot == staying -> slot = migrating; printf("The slot begins to migrate\n") }
  :: d_step { slot == migrating && KEY_ON(SOURCE) -> keyAt = RECEIVER; printf("The key migrates\n") }
  :: d_step {
      slot == migrating && !KEY_ON(SOURCE) -> slot = moved; keyAt = RECEIVER;
      printf("The slot moves\n")
    }

  :: d_step { FAULT(record[SOURCE] != dead); lose(SOURCE, missing); printf("The source loses its data\n") }
  :: d_step { FAULT(record[SOURCE] != dead); lose(SOURCE, dead); printf("The source dies for good\n") }
  :: d_step {
      FAULT(true); lose(RECEIVER, missing); digest = false; printf("The receiver loses its data\n")
    }
  :: d_step {
      FAULT(slot == migrating && KEY_ON(RECEIVER) && !HAS(noAbandonedMove));
      lose(RECEIVER, missing); slot = staying; keyAt = SOURCE; printf("The receiver dies, and the move is abandoned\n")
    }
  od
}
