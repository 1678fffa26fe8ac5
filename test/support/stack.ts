import 'reflect-metadata';

/** Several method decorators as one, the first outermost. Unlike Nest's `applyDecorators`, it lets them replace the descriptor. */
export const stack =
  (...decorators: any[]): any =>
  (prototype: object, name: string, descriptor: PropertyDescriptor) =>
    Reflect.decorate(decorators, prototype, name, descriptor);
