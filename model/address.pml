/*
 * One address, and two servers behind it. See docs/maintainers/model.md.
 *
 * With `proxy`, a replica is promoted and the address follows it, while old connections stay where they are.
 * With `backAndForth`, the address moves between two unrelated servers, which keep their processes and data.
 * recovery.pml covers the roster, so here a quiet period awaits both instances.
 */
#include "rules.h"

mtype:rule = {
  none,
  redial, countLag, suspectOnArrival, rememberReplica, proxyOverlap, neverReturn,
  oneTarget, promptMove, knownReplica, cutConnections, firstBackKnows,
  proxy, backAndForth
};

/* In ticks, which keep only the order of the spans. */
#define BELIEF  2
#define OVERLAP 2
#define LEASE   3
#define MOVES   3

#define OLD      0
#define NEW      1
#define NOWHERE  2
#define FOR_EVER 255
#define UNLISTED 255
#define PROXY    (WITH == proxy)
#define NAME(i)        (1 << i)
#define IN(set, i)     ((set) & NAME(i))
#define LEASE_ON(s, i) lease[2 * s + i]

mtype:state = { missing, quiet, open };

/* The address and the servers */
bit address = OLD;
byte moves;
mtype:state record[2] = missing;
byte lease[4], awaited[2], age[2];
bool overlaps[2];   /* its epoch allows for a former primary */
byte current[2];    /* the instances that name its epoch */
byte beenAway[2];   /* the instances that have been in the other server's epoch since this one's began */
bool promoted;      /* the old server has lost its replica */
byte lag = UNLISTED; /* for how long it has gone on listing that replica, which was cut off */
bool restarted;     /* and has then restarted empty, so that it shows no sign of ever having had one */
bool longAgo;       /* the promotion was over two minutes ago */

/* The instances */
byte link[2] = NOWHERE;
bool checked[2];    /* it has sent a heartbeat on its present connection */
bool knewReplica[2];
bool sawReplica[2]; /* on the old server's present process */
byte believes[2];   /* for how much longer it believes its server */
byte left[2];       /* its own count of its lease. At 0 it has been told */

/* Scratch, which rests at these values between steps and so adds no states. */
byte j = 2;
bool oneHolder = true;

inline countDown(timer) { if :: timer && timer != FOR_EVER -> timer-- :: else fi }

inline connect(i, s) { link[i] = s; checked[i] = false; believes[i] = 0 }

inline reset(s, state) {
  record[s] = state; age[s] = 0; awaited[s] = 0; overlaps[s] = false; current[s] = 0; beenAway[s] = 0
}

#define OUTDATED(s, i) (IN(beenAway[s], i) && HAS(neverReturn))

/* The old server has no replica now. This says whether the instance has a reason to think that it had one. */
#define SUSPECTS(i) (HAS(redial) && !longAgo \
  && (sawReplica[i] || !restarted && HAS(suspectOnArrival) || restarted && overlaps[OLD] && HAS(rememberReplica)))

inline heartbeat(s, i) {
  if
  :: record[s] == missing || OUTDATED(s, i) ->
    reset(s, quiet); awaited[s] = NAME(A) | NAME(B);
    overlaps[s] = PROXY && (s == NEW && HAS(proxyOverlap) || s == OLD && (knewReplica[i] || !restarted));
    SAY("begins a quiet period")
  :: else
  fi;
  current[s] = current[s] | NAME(i);
  beenAway[1 - s] = beenAway[1 - s] | NAME(i);
  checked[i] = true;
  if
  :: PROXY && s == OLD && !promoted -> believes[i] = BELIEF; sawReplica[i] = true; knewReplica[i] = true
  :: PROXY && s == OLD && lag != UNLISTED ->
    believes[i] = BELIEF - lag * HAS(countLag); SAY("believes the server by its replica's last acknowledgement")
  :: PROXY && s == OLD && promoted && SUSPECTS(i) ->
    if
    :: address == OLD -> believes[i] = BELIEF; SAY("finds that a new connection leads there too")
    :: else -> connect(i, NEW); SAY("finds that a new connection leads elsewhere, and follows it")
    fi
  :: else -> believes[i] = FOR_EVER
  fi
}

inline grant(s, i) {
  LEASE_ON(s, i) = LEASE;
  left[i] = LEASE;
  oneHolder = !left[1 - i];
  assert(oneHolder)
}

/* The assumptions about who is the first to reach a server. */
#define IS_STRANGER(s, i) (s == OLD && restarted && record[s] == missing && !knewReplica[i] && HAS(knownReplica))
#define MISSED_MOVE(s, i) (!PROXY && record[s] != missing && beenAway[s] && !IN(beenAway[s], i) && HAS(firstBackKnows))

#define HERE         link[me]
#define IN_EPOCH     (HERE != NOWHERE && checked[me] && IN(current[HERE], me))
#define BELIEVED     (IN_EPOCH && believes[me])
#define OVERLAP_ON(s) (overlaps[s] * OVERLAP)
#define MAY_OPEN(s)  (record[s] == quiet && (!awaited[s] || age[s] == OVERLAP_ON(s) + LEASE))

active [2] proctype instance() {
  do
  :: d_step { HERE != address -> connect(me, address); SAY("connects to the address") }
  :: d_step {
      PROXY && promoted && HERE != NEW && !HAS(oneTarget) ->
      connect(me, NEW); SAY("is sent to the new server, while others are still sent to the old one")
    }
  :: d_step {
      HERE != NOWHERE && !IS_STRANGER(HERE, me) && !MISSED_MOVE(HERE, me) ->
      printf("%c sends a heartbeat to server %d\n", 'A' + me, HERE); heartbeat(HERE, me)
    }
  :: d_step {
      BELIEVED && IN(awaited[HERE], me) ->
      LEASE_ON(HERE, me) = left[me]; awaited[HERE] = awaited[HERE] & ~NAME(me); SAY("has put back what it holds")
    }
  :: d_step {
      BELIEVED && record[HERE] == open && !left[me] && !LEASE_ON(HERE, (1 - me)) -> SAY("enters"); grant(HERE, me)
    }
  :: d_step {
      BELIEVED && left[me] && LEASE_ON(HERE, me) && (record[HERE] == open || age[HERE] >= OVERLAP_ON(HERE)) ->
      SAY("renews"); grant(HERE, me)
    }
  :: d_step { left[me] && IN_EPOCH -> left[me] = 0; LEASE_ON(HERE, me) = 0; SAY("releases") }
  od
}

inline disconnectFrom(s) { for (j : A .. B) { if :: link[j] == s -> connect(j, NOWHERE) :: else fi } }

active proctype servers() {
  do
  :: d_step {
      printf("A tick passes\n");
      for (j : 0 .. 1) {
        countDown(LEASE_ON(OLD, j)); countDown(LEASE_ON(NEW, j)); countDown(left[j]); countDown(believes[j]);
        if :: record[j] == quiet && age[j] < OVERLAP_ON(j) + LEASE -> age[j]++ :: else fi
      }
      if :: lag < BELIEF -> lag++ :: else fi
    }
  :: d_step { MAY_OPEN(OLD) -> record[OLD] = open; age[OLD] = 0; awaited[OLD] = 0; printf("Server 0 opens\n") }
  :: d_step { MAY_OPEN(NEW) -> record[NEW] = open; age[NEW] = 0; awaited[NEW] = 0; printf("Server 1 opens\n") }

  :: d_step { PROXY && !promoted -> promoted = true; lag = 0; printf("The replica is promoted, without the key\n") }
  :: d_step { lag != UNLISTED -> lag = UNLISTED; printf("The old primary stops listing its replica\n") }
  :: d_step { PROXY && promoted && address == OLD -> address = NEW; printf("The address moves for new connections\n") }
  :: d_step { PROXY && promoted && !longAgo && !HAS(promptMove) -> longAgo = true; printf("Two minutes pass\n") }
  :: d_step {
      PROXY && promoted && !restarted -> printf("The old primary restarts empty\n");
      restarted = true; lag = UNLISTED; reset(OLD, missing);
      for (j : A .. B) { LEASE_ON(OLD, j) = 0; sawReplica[j] = false }
      disconnectFrom(OLD);
      skip
    }

  :: d_step {
      !PROXY && moves < MOVES -> moves++;
      if :: HAS(cutConnections) -> disconnectFrom(address) :: else fi;
      address = 1 - address; printf("The address moves to server %d\n", address)
    }
  od
}
