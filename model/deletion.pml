/*
 * Keys vanish one by one, as when a cache's clear() scans and deletes. See docs/maintainers/model.md.
 *
 * Two holders can then overlap, so this checks something weaker: the call of the one that was overlapped fails.
 */
#include "rules.h"

mtype:rule = { none, noPutBack, noExcuse, noSecondTry, answeredOrWarned };

#define NAME(i) (1 << i)

mtype:state = { missing, quiet, open };

/* The server */
mtype:state record = open;
byte awaited;
bool stored[2];

/* The instances */
bool current[2] = true;
bool inside[2];
bool overlapped[2]; /* the other has entered since this one did */
bool sawLoss[2];    /* it has come into a new epoch since it entered */
bool tried[2];      /* it has sent its release, and has had no answer */

bool toldOfOverlap = true;

inline stop(i) { inside[i] = false; stored[i] = false; overlapped[i] = false; sawLoss[i] = false; tried[i] = false }

active [2] proctype instance() {
  do
  :: d_step {
      !current[me] -> SAY("sends a heartbeat");
      if :: record == missing -> record = quiet; awaited = NAME(A) | NAME(B) :: else fi;
      current[me] = true;
      sawLoss[me] = inside[me]
    }
  :: d_step {
      current[me] && (awaited & NAME(me)) -> awaited = awaited & ~NAME(me);
      if
      :: tried[me]
      :: !tried[me] && inside[me] && !stored[me] && HAS(noPutBack) -> stop(me); SAY("is told that its lease has gone")
      :: else -> stored[me] = inside[me]; SAY("has put back what it holds")
      fi
    }
  :: d_step {
      current[me] && record == open && !inside[me] && !stored[1 - me] -> SAY("enters");
      inside[me] = true; stored[me] = true; overlapped[1 - me] = overlapped[1 - me] || inside[1 - me] && !tried[1 - me]
    }
  :: d_step {
      inside[me] && !tried[me] && (sawLoss[me] || !current[me] || !HAS(answeredOrWarned)) ->
      tried[me] = true; stored[me] = false; SAY("sends its release, and the reply is lost")
    }
  :: d_step {
      current[me] && inside[me] ->
      if
      :: stored[me] || sawLoss[me] && !HAS(noExcuse) || tried[me] && (!sawLoss[me] || !HAS(noSecondTry)) ->
        SAY("releases, and its call succeeds"); toldOfOverlap = !overlapped[me]; assert(toldOfOverlap)
      :: else -> SAY("releases, and its call fails")
      fi;
      stop(me)
    }
  od
}

active proctype server() {
  do
  :: d_step { record == quiet && !awaited -> record = open; printf("The quiet period ends\n") }
  :: d_step { stored[A] = false; stored[B] = false; printf("The lock's key is deleted\n") }
  :: d_step { record = missing; awaited = 0; current[A] = false; current[B] = false; printf("The record is deleted\n") }
  od
}
